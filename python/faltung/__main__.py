"""`python -m faltung` says what this installation runs on."""

from faltung import _native, cuda


def main() -> None:
    """Prints the version, the instruction set, the number of threads and the GPU."""
    print(f"faltung {_native.__version__}")
    print(f"instruction set: {_native.get_isa()}")
    print(f"threads: {_native.get_num_threads()}")
    print(f"GPU: {cuda._describe()}")


if __name__ == "__main__":
    main()
