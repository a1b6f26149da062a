// Splits nvdisasm's output into kernels.
import { parseInstruction } from './instruction.ts';

/** A function's value of an attribute in the .nv.info section. */
function getAttribute(listing, attribute, kernelName) {
  const entry = `nvinfo : ${attribute}\\n(?:(?!.*nvinfo).*\\n)*?.*index@\\(${RegExp.escape(kernelName)}\\)\\n.*(0x\\w+)`;
  const match = new RegExp(entry).exec(listing);
  if (!match) throw new Error(`The listing has no ${attribute} for ${kernelName}`);
  return Number(match[1]);
}

/** `labels` maps each label to the index of the instruction after it. */
export function parseCode(text) {
  const instructions = [];
  const labels = new Map();
  for (const line of text.split('\n')) {
    const label = /^(\S+):/.exec(line)?.[1];
    const instruction = parseInstruction(line);
    if (label) labels.set(label, instructions.length);
    else if (instruction) instructions.push(instruction);
    else if (/^\s*\/\*[0-9a-f]+\*\//.test(line)) throw new Error(`Cannot parse the instruction ${line.trim()}`);
  }
  return { instructions, labels };
}

export function parseKernels(listing) {
  return listing.split(/^\s*\.section\s+/m).flatMap((section) => {
    const name = /^\.text\.([^,]+),/.exec(section)?.[1];
    if (!name) return [];
    return {
      name,
      registerCount: getAttribute(listing, 'EIATTR_REGCOUNT', name),
      frameBytes: getAttribute(listing, 'EIATTR_FRAME_SIZE', name),
      ...parseCode(section),
    };
  });
}
