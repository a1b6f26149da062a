import { expect, test } from 'vitest';
import { fromFloat32, toFloat32 } from '../../../../src/model/weights/float-types.ts';

const decodeBits = (type, bits) => toFloat32(type, new Uint8Array(Uint16Array.from(bits).buffer));
const encodeBits = (type, values) => new Uint16Array(fromFloat32(type, Float32Array.from(values)).buffer);

test('known bit patterns decode to their values', () => {
  const f16 = decodeBits('f16', [0x3c00, 0xc100, 0x7bff, 0x0001, 0x0400, 0x8000, 0xfc00, 0x7e00]);
  expect([...f16]).toEqual([1, -2.5, 65_504, 2 ** -24, 2 ** -14, -0, -Infinity, Number.NaN]);
  expect([...decodeBits('bf16', [0x3f80, 0xc020, 0x0001, 0x7f80])]).toEqual([1, -2.5, 2 ** -133, Infinity]);
});

test.each([
  ['f16', 0x7c00],
  ['bf16', 0x7f80],
])('every %s value survives a round trip, and every midpoint rounds to even', (type, infinityBits) => {
  const bits = Uint16Array.from({ length: infinityBits }, (_, index) => index);
  const values = [...decodeBits(type, bits)];
  expect(encodeBits(type, values)).toEqual(bits);
  const midpoints = values.slice(1).map((value, index) => -(value + values[index]) / 2);
  expect(encodeBits(type, midpoints)).toEqual(bits.slice(1).map((upperBits) => 0x8000 | (upperBits & ~1)));
  expect([...decodeBits(type, encodeBits(type, [3.4e38, 1e-44, Number.NaN]))]).toEqual([Infinity, 0, Number.NaN]);
});

test.each(['bf16', 'f16', 'f32'])('%s decodes from a Buffer at an odd offset', (type) => {
  const bytes = Buffer.concat([Uint8Array.of(0), fromFloat32(type, Float32Array.of(1.5, -3))]).subarray(1);
  expect([...toFloat32(type, bytes)]).toEqual([1.5, -3]);
});
