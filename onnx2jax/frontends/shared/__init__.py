"""What several frontends have in common, above all the rules of both TensorFlow and TFLite."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # Importing a file registers its rules.
    importlib.import_module(f"{__name__}.{_module.name}")
