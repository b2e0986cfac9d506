"""Training on an accelerator, or its bounds from compiling for one. See README.md."""
