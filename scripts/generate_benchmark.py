"""Under torch.compile, beside eager mode and Inductor: `generate`, writing one row, and a warm start."""

from devtools.generating import main

if __name__ == "__main__":
    main()
