#!/bin/sh
# Makes .venv in the repository's root, unless it is up to date. With the argument `dev`, adds the tools for tests.
set -eu
cd -P "$(dirname "$0")/.."
exec </dev/null >&2

extra=${1:-}
# Written last, so that an interrupted setup is redone. It names the folder because a virtual environment cannot move.
stamp=.venv/ready$extra
wanted="$PWD $(cksum <pyproject.toml)"

is_ready() {
    [ -x .venv/bin/python ] && [ -f "$1" ] && read -r found <"$1" && [ "$found" = "$wanted" ]
}

is_ready "$stamp" && exit

# A worker and a main process may well be started together.
mkdir -p .tools
exec 9>.tools/lock
flock 9
is_ready "$stamp" && exit

echo "Setting up $PWD/.venv; later runs skip this."
PATH=$PATH:$PWD/.tools/bin
# uv downloads Python 3.11 only if it finds none, and it cannot see one that pyenv has not activated.
for folder in "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.11*/bin; do
    PATH=$PATH:$folder
done

if ! uv --version >/dev/null 2>&1; then
    python3 -m pip install --quiet --upgrade --target .tools uv || {
        echo "Cannot install uv with pip. Install pip for python3 (on Debian, python3-pip) or uv, and try again."
        exit 1
    }
fi

is_ready .venv/ready || {
    case $PWD in
    # Intel's CPU runtime finds no device if the real path of its library holds a space.
    *" "*) venv=${XDG_CACHE_HOME:-$HOME/.cache}/strata/venv-$(echo "$PWD" | cksum | tr " " -) ;;
    *) venv=.venv ;;
    esac
    rm -rf .venv "$venv"
    uv venv --quiet --no-project --python 3.11 "$venv"
    [ -e .venv ] || ln -s "$venv" .venv
}
uv pip install --python .venv --compile-bytecode --editable ".${extra:+[$extra]}"
echo "$wanted" | tee .venv/ready >"$stamp"
