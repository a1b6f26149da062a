import { getTensorBytes } from '../../model/weights/tensor-bytes.ts';
import type { DeviceBuffer, Session } from '../../native/addon.ts';
import type { AttentionMetadataBuilder } from '../attention/attention-backend.ts';
import { type DataType, ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import { STEP_INPUTS, type StepInputName } from '../graph/step-inputs.ts';
import { resolveShape, type StepShape, type StepTensors } from '../step-tensors.ts';
import type { GpuDevice, GpuEvent } from './gpu-device.ts';

/** One for each step that can be in flight. */
const STAGING_SLOT_COUNT = 2;

/** A graph input that the host fills for each step. */
export interface StepInput {
  readonly name: string;
  readonly type: DataType;
  readonly array: Int32Array | Float32Array;
  getShape(stepShape: StepShape): readonly number[];
}

/** The inputs `names`, which `tensors` fills, and those of `metadataBuilder`. */
export function listStepInputs(
  names: readonly StepInputName[],
  tensors: StepTensors,
  metadataBuilder: AttentionMetadataBuilder,
): StepInput[] {
  return [
    ...names.map((name) => ({
      name,
      type: STEP_INPUTS[name].type,
      array: tensors.arrays[name]!,
      getShape: (stepShape: StepShape) => resolveShape(STEP_INPUTS[name].shape, stepShape),
    })),
    ...metadataBuilder.inputs.map((input) => ({
      name: input.name,
      type: 'i32' as const,
      array: input.array,
      getShape: () => input.shape,
    })),
  ];
}

interface BufferedInput extends StepInput {
  readonly buffer: DeviceBuffer;
  readonly stagingSlots: readonly Uint8Array[];
  /** The source of the last upload, which therefore equals the start of `buffer`. */
  uploaded: Uint8Array;
}

/** The device buffers of a graph's step inputs. Their addresses are fixed, as CUDA graph replay requires. */
export class StepInputBuffers {
  private readonly device: GpuDevice;
  private readonly session: Session;
  private readonly inputs: readonly BufferedInput[];
  /** Each is complete once the device has read its staging slot. */
  private readonly slotEvents: readonly GpuEvent[];
  private slot = 0;

  constructor(
    device: GpuDevice,
    inputs: readonly StepInput[],
    { session = device.session, stagingSlotCount = STAGING_SLOT_COUNT } = {},
  ) {
    this.device = device;
    this.session = session;
    this.slotEvents = Array.from({ length: stagingSlotCount }, () => device.createEvent());
    this.inputs = inputs.map((input) => {
      const { byteLength } = input.array;
      const stagingSlots = this.slotEvents.map(() => new Uint8Array(device.allocateStaging(byteLength)));
      return { ...input, buffer: device.allocate(byteLength), stagingSlots, uploaded: new Uint8Array() };
    });
  }

  /** A caller that writes to the buffer must then call `invalidate`. */
  getBuffer(name: string): DeviceBuffer {
    return this.inputs.find((input) => input.name === name)!.buffer;
  }

  /** Makes the next `upload` include the input `name`. */
  invalidate(name: string): void {
    this.inputs.find((input) => input.name === name)!.uploaded = new Uint8Array();
  }

  /** Queues uploads of the inputs that changed. It waits only if the device is `stagingSlotCount` calls behind. */
  upload(stepShape: StepShape): void {
    this.slot = (this.slot + 1) % this.slotEvents.length;
    const event = this.slotEvents[this.slot]!;
    if (!event.isComplete()) event.synchronize();
    for (const input of this.inputs) {
      const current = new Uint8Array(input.array.buffer, 0, getTensorBytes(input.type, input.getShape(stepShape)));
      if (Buffer.compare(current, input.uploaded.subarray(0, current.length)) === 0) continue;
      const staged = input.stagingSlots[this.slot]!.subarray(0, current.length);
      staged.set(current);
      this.device.upload(input.buffer, staged);
      input.uploaded = staged;
    }
    event.record();
  }

  bind(stepShape: StepShape): void {
    for (const { name, type, getShape, buffer } of this.inputs) {
      this.session.bindInput(name, buffer, ONNX_DATA_TYPES[type], getShape(stepShape));
    }
  }
}
