import type { CudaStream, HostData } from '../../../native/addon.ts';
import type { FusedKernels } from '../cuda/fused-kernels.ts';
import { type KernelLaunch, type KernelScalars, packKernelParameter } from '../cuda/kernel-module.ts';

/** Runs one graph node's kernels on host arrays, and copies the results back into them. */
export type KernelExecutor = (
  launches: readonly KernelLaunch[],
  tensors: readonly (HostData | undefined)[],
  scalars: KernelScalars,
) => void;

export function createGpuExecutor(stream: CudaStream, kernels: FusedKernels): KernelExecutor {
  return (launches, tensors, scalars) => {
    // A tensor that is passed twice has one copy on the device.
    const present = new Set(tensors.filter((host) => host !== undefined));
    const buffers = new Map(Array.from(present, (host) => [host, stream.allocate(host.byteLength)]));
    const addresses = tensors.map((host) => BigInt(host ? buffers.get(host)!.address : 0));
    for (const [host, device] of buffers) stream.copy(device, host);
    stream.launch(kernels.encodeLaunches(launches), scalars.rowCount, packKernelParameter(addresses, scalars));
    for (const [host, device] of buffers) stream.copy(host, device);
    stream.synchronize();
    for (const device of buffers.values()) stream.free(device);
  };
}
