#!/usr/bin/env bash
# Build the manual into build/site. A link to a missing page or heading is an error.
set -euo pipefail
cd "$(dirname "$0")/.."

# The site's source has the repository's layout, so the same relative links work in both.
rm -rf build/site-source
mkdir -p build/site-source
cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE configs docs examples build/site-source
zensical build --strict --clean
