"""Check a model's CUDA kernels without a GPU: python scripts/check_cuda.py MODEL.onnx"""

from devtools.emulator.check import main

if __name__ == "__main__":
    main()
