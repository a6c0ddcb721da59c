# Compiles the ONNX schema with protoc-c into the internal archive.

SCHEMA := $(BUILD)/generated/proto/onnx.pb-c
SCHEMA_OBJECT := $(BUILD)/obj/proto/onnx.pb-c.o

$(SCHEMA).c $(SCHEMA).h &: proto/onnx.proto
	@mkdir -p $(BUILD)/generated
	protoc-c --c_out=$(BUILD)/generated $<

$(SCHEMA_OBJECT): $(SCHEMA).c
	@mkdir -p $(@D)
	$(CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -c $< -o $@

$(filter $(BUILD)/obj/proto/%,$(CORE_OBJECTS)): | $(SCHEMA).h
$(CORE_ARCHIVE): $(SCHEMA_OBJECT)
