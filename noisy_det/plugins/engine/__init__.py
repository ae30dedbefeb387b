"""Components that the mmdet and mmpretrain plugins have in common."""
