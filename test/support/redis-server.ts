import { onTestFinished } from 'vitest';
import { startRedis } from '../../bench/support/redis-server.ts';

/** Starts a Redis server that is stopped when the test ends. */
export async function startRedisForTest(options) {
  const redis = await startRedis(options);
  onTestFinished(redis.stop);
  return redis;
}
