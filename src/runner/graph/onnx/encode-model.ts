import { BinaryWriter, WireType } from '@bufbuild/protobuf/wire';
import { type DataType, ONNX_DATA_TYPES } from './data-types.ts';

export interface ValueInfo {
  readonly name: string;
  readonly type: DataType;
  /** A string is a symbolic dimension. */
  readonly shape: readonly (number | string)[];
}

/** A plain number is an integer. */
export type Attribute = number | string | { readonly float: number } | readonly number[];

export interface Node {
  readonly operator: string;
  readonly domain: string;
  /** An empty name skips an optional input. */
  readonly inputs: readonly string[];
  readonly outputs: readonly string[];
  readonly attributes: Readonly<Record<string, Attribute>>;
}

export interface GraphDefinition {
  readonly inputs: readonly ValueInfo[];
  readonly outputs: readonly ValueInfo[];
  readonly nodes: readonly Node[];
}

const IR_VERSION = 10;
const STANDARD_OPSET = 21;
const ATTRIBUTE_TYPES = { float: 1, int: 2, string: 3, ints: 7 };

/** Writes protobuf fields by their numbers in onnx.proto. */
class ProtoWriter {
  readonly writer = new BinaryWriter();

  writeInteger(field: number, value: number): this {
    this.writer.tag(field, WireType.Varint).int64(value);
    return this;
  }

  writeFloat(field: number, value: number): this {
    this.writer.tag(field, WireType.Bit32).float(value);
    return this;
  }

  writeString(field: number, value: string): this {
    this.writer.tag(field, WireType.LengthDelimited).string(value);
    return this;
  }

  writeMessage(field: number, writeBody: () => void): this {
    this.writer.tag(field, WireType.LengthDelimited).fork();
    writeBody();
    this.writer.join();
    return this;
  }
}

function writeAttribute(out: ProtoWriter, name: string, value: Attribute): void {
  out.writeString(1, name);
  if (typeof value === 'number') out.writeInteger(3, value).writeInteger(20, ATTRIBUTE_TYPES.int);
  else if (typeof value === 'string') out.writeString(4, value).writeInteger(20, ATTRIBUTE_TYPES.string);
  else if ('float' in value) out.writeFloat(2, value.float).writeInteger(20, ATTRIBUTE_TYPES.float);
  else {
    for (const item of value) out.writeInteger(8, item);
    out.writeInteger(20, ATTRIBUTE_TYPES.ints);
  }
}

function writeNode(out: ProtoWriter, node: Node): void {
  for (const input of node.inputs) out.writeString(1, input);
  for (const output of node.outputs) out.writeString(2, output);
  out.writeString(3, `${node.operator}:${node.outputs[0]}`).writeString(4, node.operator).writeString(7, node.domain);
  for (const [name, value] of Object.entries(node.attributes))
    out.writeMessage(5, () => writeAttribute(out, name, value));
}

function writeValueInfo(out: ProtoWriter, { name, type, shape }: ValueInfo): void {
  const writeShape = () => {
    for (const size of shape)
      out.writeMessage(1, () => (typeof size === 'number' ? out.writeInteger(1, size) : out.writeString(2, size)));
  };
  const writeTensorType = () => out.writeInteger(1, ONNX_DATA_TYPES[type]).writeMessage(2, writeShape);
  out.writeString(1, name).writeMessage(2, () => out.writeMessage(1, writeTensorType));
}

export function encodeModel({ inputs, outputs, nodes }: GraphDefinition): Uint8Array {
  const out = new ProtoWriter().writeInteger(1, IR_VERSION);
  for (const domain of new Set(['', ...nodes.map((node) => node.domain)])) {
    out.writeMessage(8, () => out.writeString(1, domain).writeInteger(2, domain === '' ? STANDARD_OPSET : 1));
  }
  out.writeMessage(7, () => {
    out.writeString(2, 'reprise');
    for (const node of nodes) out.writeMessage(1, () => writeNode(out, node));
    for (const input of inputs) out.writeMessage(11, () => writeValueInfo(out, input));
    for (const output of outputs) out.writeMessage(12, () => writeValueInfo(out, output));
  });
  return out.writer.finish();
}
