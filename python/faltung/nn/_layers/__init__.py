"""The layers and losses that `faltung.nn` exports, by family."""
