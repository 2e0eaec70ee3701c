import sys

from onnx2jax.tools.cli import main

sys.exit(main())
