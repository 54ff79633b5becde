"""The methods of Torch7 and dpnn, as mixins of `Module`."""

# The mixins lie between `nn`'s base classes and its `Module`, so `nn` has to start the import.
import faltung.nn  # noqa: F401
