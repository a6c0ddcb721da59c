# Completion for onnx-fuse and onnx-run. Flags and commands come from --help.

_onnx_fuse_words() {
    local program=$1 current=$2 previous=$3 commands command=
    commands=$("$program" --help | sed -n 's/^  onnx-[a-z]* \([a-z][a-z]*\) [A-Z].*/\1/p')
    if grep -qxF -- "${COMP_WORDS[1]}" <<<"$commands"; then
        command=${COMP_WORDS[1]}
    fi
    case $previous in
    --target) echo bundled ort-cuda ort-cpu onnx ;;
    --dtype) echo fp16 bf16 ;;
    --skip | --require) echo attention qkv rotary padding norms ;;
    --device) echo auto cpu cuda ;;
    --sdpa-kernel) echo flash efficient cudnn math ;;
    *)
        if [[ $current == -* ]]; then
            "$program" ${command:+"$command"} --help | sed -n 's/^  \(--[a-z-]*\).*/\1/p'
        elif [[ $COMP_CWORD == 1 && -n $current && -z $(compgen -f -- "$current") ]]; then
            echo "$commands"
        fi
        ;;
    esac
}

# With no word to offer, the shell completes the names of files.
_onnx_fuse() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    mapfile -t COMPREPLY < <(compgen -W "$(_onnx_fuse_words "${COMP_WORDS[0]}" "$current" "$previous")" -- "$current")
}

complete -o default -F _onnx_fuse onnx-fuse onnx-run
