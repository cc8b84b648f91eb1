// onnxruntime-web does not give a model's metadata, so this reads it from the file, a Protocol Buffers message.

export function readMetadata(model) {
  // Each entry is a field 14 of the model. Its own fields 1 and 2 are its key and its value.
  const text = (entry, number) => new TextDecoder().decode(fieldsNumbered(entry, number)[0]);
  return Object.fromEntries(fieldsNumbered(model, 14).map((entry) => [text(entry, 1), text(entry, 2)]));
}

function fieldsNumbered(message, number) {
  let position = 0;
  function readInteger() {
    const byte = message[position++];
    return byte >= 128 ? byte - 128 + 128 * readInteger() : byte;
  }
  const fields = [];
  while (position < message.length) {
    const tag = readInteger();
    const integer = readInteger();
    if (tag % 8 !== 2) continue; // The integer was the field's value. Otherwise it is the field's length.
    if (tag >> 3 === number) fields.push(message.subarray(position, position + integer));
    position += integer;
  }
  return fields;
}
