// Run by the stub driver, with the KernelSpec that it found in a cubin. Prints the path of that cubin's emulator.
import { createKernelModule } from '../../../src/runner/gpu/cuda/kernel-modules.ts';
import { buildEmulator } from '../cuda-kernels/build-emulator.ts';

const spec = JSON.parse(process.env.CUDA_STUB_KERNEL_SPEC);
// For each variant, or each kind of module that has no variants, an edit that injects a fault.
const edits = JSON.parse(process.env.CUDA_STUB_KERNEL_EDITS ?? '{}');
process.stdout.write(buildEmulator(createKernelModule(spec), edits[spec.variant ?? spec.kind]));
