"""Layout-free checkpoints: save, verify, restore and export."""
