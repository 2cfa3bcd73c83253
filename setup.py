"""Lists the packages. setup.cfg cannot combine discovery with `configs`, which lies outside."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["mmsmile", "mmsmile.*"]), "mmsmile.configs"])
