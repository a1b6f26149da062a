import swagger from '@fastify/swagger';
import Type from 'typebox';
import { readPackageJson } from '../../common/package-path.ts';
import type { App } from '../http/app-state.ts';
import { KEY_HEADERS } from '../http/authentication.ts';
import { AnyObject } from '../protocol/schema.ts';
import { expandUnsupportedFields } from '../protocol/unsupported-fields.ts';

/** Serves an OpenAPI document for the routes added after this call, generated from their schemas. */
export async function addOpenApi(app: App): Promise<void> {
  const { description, version } = readPackageJson();
  const securitySchemes = {
    bearer: { type: 'http', scheme: 'bearer' },
    ...Object.fromEntries(KEY_HEADERS.map((name) => [name, { type: 'apiKey', in: 'header', name } as const])),
  } as const;
  await app.register(swagger, {
    openapi: {
      // The first version that is compatible with JSON Schema, which allows an array as `type`.
      openapi: '3.1.0',
      info: { title: 'Reprise', description, version },
      components: { securitySchemes },
      security: Object.keys(securitySchemes).map((name) => ({ [name]: [] })),
    },
  });
  let document: string | undefined;
  const schema = { summary: 'This document', security: [], response: { 200: Type.Unsafe<string>(AnyObject) } };
  app.get('/openapi.json', { config: { audience: 'anyone' }, schema }, async (_request, reply) => {
    document ??= JSON.stringify(app.swagger(), expandUnsupportedFields);
    return reply.type('application/json').send(document);
  });
}
