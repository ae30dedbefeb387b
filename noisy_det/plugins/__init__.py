"""The only code that imports OpenMMLab."""
