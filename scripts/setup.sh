# Makes .venv with the tested versions, and activates it. For bash: `. scripts/setup.sh`, or `. scripts/setup.sh tests`.
setup() {
    local root wanted
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    wanted=(--editable "$root[plot]")
    if [ "${1:-}" = tests ]; then
        wanted=(--editable "$root[dev]" --requirements "$root/tests/requirements.txt")
    fi
    if [ ! -x "$root/.venv/bin/uv" ]; then
        "${PYTHON:-python3}" -m venv "$root/.venv" && "$root/.venv/bin/pip" install --quiet uv || return
    fi
    . "$root/.venv/bin/activate"
    unset PYTHONDONTWRITEBYTECODE # every worker would compile torch and transformers again
    # vLLM's CPU build asks for a build of torch that the package index does not have. An override drops extras, such
    # as Ray's job server, so the rest are constraints.
    grep '^torch' "$root/constraints.txt" >"$root/.venv/overrides.txt"
    UV_SYSTEM_CERTS=1 uv pip install --quiet --constraints "$root/constraints.txt" \
        --overrides "$root/.venv/overrides.txt" "${wanted[@]}"
}
setup "$@"
