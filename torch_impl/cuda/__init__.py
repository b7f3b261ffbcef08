"""What the CUDA kernels of every op share: the headers with Hopper's instructions, and tensor maps."""

from pathlib import Path

FOLDER = Path(__file__).parent
