/** `TensorProto.DataType` in onnx.proto. */
export const ONNX_DATA_TYPES = { f32: 1, u8: 2, i32: 6, i64: 7, f16: 10, bf16: 16 } as const;

export type DataType = keyof typeof ONNX_DATA_TYPES;
