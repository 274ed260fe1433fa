import re
from pathlib import Path

import torch

USAGE = Path(__file__).parents[3] / "USAGE.md"
_EXAMPLE = r"^### ([^\n]+)\n(?:(?!^#).)*?^```python\n(.*?)^```"
EXAMPLES = dict(re.findall(_EXAMPLE, USAGE.read_text(), re.MULTILINE | re.DOTALL))


def run_example(title, device="cuda"):
    """Runs the code under that heading of USAGE.md, and returns its variables."""
    torch.manual_seed(0)
    variables = {"__name__": "example"}
    exec(compile(EXAMPLES[title].replace('"cuda"', f'"{device}"'), f"USAGE.md: {title}", "exec"), variables)
    return variables
