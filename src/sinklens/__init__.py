"""See what meaningless tokens do inside a language model.

Names are imported on first use, so `import sinklens` loads no torch.
"""

import lazy_loader

# The public names are listed in __init__.pyi, where editors and type checkers find them too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
