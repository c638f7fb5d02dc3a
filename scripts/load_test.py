"""Serve a model as a web server would, beside ONNX Runtime. The status is 0 only if ours behaves."""

from devtools.load import main

if __name__ == "__main__":
    main()
