"""Package the top-level ``configs`` directory as ``noisy_det/configs``. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["noisy_det*"]), "noisy_det.configs"],
    package_dir={"noisy_det.configs": "configs"},
    package_data={"noisy_det": ["py.typed", "audit/report/page/*"], "noisy_det.configs": ["**/*.py"]},
)
