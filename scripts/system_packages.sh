#!/bin/sh
# Installs the Debian packages that some tests need, if that takes no password; otherwise says what is skipped.
set -u

packages=""
skipped=""

need() { # package, the tests that need it, then a command that succeeds if it is there
    package=$1 tests=$2
    shift 2
    if ! "$@" >/dev/null 2>&1; then
        packages="$packages $package"
        skipped="$skipped
  $package: $tests"
    fi
}

need pocl-opencl-icd "the cl backend without a GPU" ls /etc/OpenCL/vendors/pocl.icd
need oclgrind "the bounds and races of OpenCL kernels" command -v oclgrind
need qemu-user "AArch64 code on other machines" command -v qemu-aarch64
need llvm "the analysis of generated code" command -v llvm-mca
[ -z "$packages" ] && exit 0

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@" 2>/dev/null; fi
}

if command -v apt-get >/dev/null && as_root true; then
    echo "Installing$packages"
    as_root apt-get update -qq
    # shellcheck disable=SC2086
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null && exit 0
fi
echo "These packages are missing, so their tests are skipped:$skipped"
echo "On Debian or Ubuntu: sudo apt-get install$packages"
