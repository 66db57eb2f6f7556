"""Windows CE handhelds and OpenCL accelerators on the D-Bus system bus.

`__init__.pyi` lists the public API. Each name is imported when it is first used.
"""

import lazy_loader

__version__ = "2.0.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
