// For Dockerfile.cuda: node scripts/stage-app.ts DIRECTORY [WHEEL...]
import { join } from 'node:path';
import { buildDist } from '../bin/build-dist.js';
import { selectWheels } from '../src/cli/setup-cuda.ts';
import { stageRuntime } from './packaging/stage-runtime.ts';

const [directory, ...wheelKeys] = process.argv.slice(2) as [string, ...string[]];
stageRuntime(directory, selectWheels(wheelKeys));
buildDist(join(directory, 'dist'));
