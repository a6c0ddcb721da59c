"""proto/onnx.proto against the descriptor in the onnx package."""

import re
import subprocess

import onnx
from google.protobuf import descriptor_pb2

from programs import ROOT


def facts_of(messages, scope=""):
    facts = set()
    for message in messages:
        name = f"{scope}{message.name}"
        for field in message.field:
            oneof = message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else None
            facts.add(
                (name, field.name, field.number, field.label, field.type, field.type_name, field.options.packed, oneof)
            )
        facts |= {(name, enum.name, value.name, value.number) for enum in message.enum_type for value in enum.value}
        facts |= facts_of(message.nested_type, f"{name}.")
    return facts


def test_every_field_agrees(tmp_path):
    known = int(re.search(r"NEWEST_KNOWN_IR_VERSION = (\d+)", (ROOT / "proto" / "ir_version.h").read_text())[1])
    subprocess.run(["protoc-c", f"--descriptor_set_out={tmp_path / 'ours'}", "proto/onnx.proto"], cwd=ROOT, check=True)
    ours = facts_of(descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "ours").read_bytes()).file[0].message_type)
    descriptor = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    theirs = facts_of(descriptor.message_type)

    # Versions only add, so the older of the two must be part of the newer.
    if known >= onnx.IR_VERSION:
        assert theirs <= ours
    if known <= onnx.IR_VERSION:
        assert ours <= theirs
