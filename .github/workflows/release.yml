# Builds the sdist and the manylinux_2_28 wheels as artifacts. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { architecture: x86_64, runner: ubuntu-24.04 }
          - { architecture: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    env:
      RUSTUP_TOOLCHAIN: "1.100"
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/build-release ${{ matrix.architecture }}
      - name: Run the wheel with glibc 2.28
        run: >
          docker run --rm --volume "$PWD/dist/release:/release:ro"
          quay.io/pypa/manylinux_2_28_${{ matrix.architecture }}
          sh -c 'python3.12 -m pip install /release/*.whl && python3.12 -m sparsevox info'
      - uses: actions/upload-artifact@v7
        with:
          name: release-${{ matrix.architecture }}
          path: dist/release
          if-no-files-found: error
