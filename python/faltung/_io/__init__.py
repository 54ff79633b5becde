"""The file formats behind `faltung.save` and `faltung.load`."""
