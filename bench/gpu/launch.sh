#!/bin/sh
# A bundle's `check` and `reprise` are symlinks to this script.
root=$(dirname "$(readlink -f "$0")")/../..

# PyTorch's wheels install NVIDIA's libraries as Python packages. cuDNN is found only on the loader's path.
python_library_path=$("${PYTHON:-python3}" -c '
import glob, nvidia
print(":".join(lib for package_directory in nvidia.__path__ for lib in sorted(glob.glob(package_directory + "/*/lib"))))' 2>/dev/null)
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$root/lib${python_library_path:+:$python_library_path}"
# Without it, every process and worker thread strips the types of its modules again.
export NODE_COMPILE_CACHE="${NODE_COMPILE_CACHE:-$root/build/compile-cache}"

case $0 in
  *check) exec "$root/bin/node" "$root/bench/gpu/check.ts" "$@" ;;
  *) exec "$root/bin/node" "$root/src/cli/main.ts" "$@" ;;
esac
