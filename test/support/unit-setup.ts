// Without this, whether a test file's responses are validated would depend on the files that its process ran before.
import './server/response-validation.ts';
