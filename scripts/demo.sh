#!/bin/sh
# Usage: demo.sh BUILD
# Fuses the demo models, compares each result with its original, and times both.
set -eu
build=$1

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

demonstrate() {
    original=models/demo/$1.onnx
    fused=$build/demo/$1.onnx
    shift
    show "$build/bin/onnx-fuse" "$original" "$fused" --verify
    show "$build/bin/onnx-run" bench "$original" "$@"
    show "$build/bin/onnx-run" bench "$fused" "$@"
}

mkdir -p "$build/demo"
demonstrate decoder --length 256
demonstrate encoder --batch 16 --length 16:128
