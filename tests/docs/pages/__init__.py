"""What each page's examples need. docs/start-app.md has start_app.py, and README.md readme.py.

A module may define:

- `GPUS`: as `syncd demo --gpus`. Without it, the demo has PoCL.
- `async def set_up(reader)`, which is given a `tests.docs.reader.Reader`.
- `def check(reader, output)`, which is given all that the examples printed.
"""
