// The token services that the tests call, on one port. `mod.rs` has the helpers for them.
//
// OAuth is served by oidc-provider, a certified authorization server, which revokes a grant when a rotated refresh token
// is used again. GitHub and Google are mocks that verify each JWT. Paths under /api accept the tokens of all three, and
// paths under /test are for the tests themselves.

import { generateKeyPairSync, randomUUID, verify } from "node:crypto";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";

const { default: Provider } = await import(createRequire(`${process.env.TEST_TOOLS}/`).resolve("oidc-provider"));
const { privateKey, publicKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

// The tokens of `brief` last two seconds, and the refresh tokens of `steady` are not rotated.
const lifetime = (_context, _token, client) => (client.clientId === "brief" ? 2 : 3600);
const provider = new Provider("https://auth.mock.test", {
  clients: ["app", "brief", "steady"].map((id) => ({
    client_id: id,
    client_secret: "the client's secret: +/%",
    grant_types: ["authorization_code", "client_credentials", "refresh_token"],
    redirect_uris: ["https://app.mock.test/back"],
  })),
  scopes: ["offline_access", "read", "write"],
  features: { clientCredentials: { enabled: true }, devInteractions: { enabled: false } },
  rotateRefreshToken: (context) => context.oidc.client.clientId !== "steady",
  ttl: { AccessToken: lifetime, ClientCredentials: lifetime, RefreshToken: 3600, Grant: 3600 },
  findAccount: (_context, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
});

// Each request to a token service, with whose it was and how it ended.
const requests = [];
// What each token of the mocks allows.
const mockTokens = new Map();
// The user of each refresh token that has ever been issued, and each user's grant.
const users = new Map();
const grants = new Map();
// The tokens that /api has seen for each subject, and those that it rejects.
const seen = new Map();
const rejected = new Set();
// The users whose next refresh is carried out, and then loses its connection.
const losingAnswer = new Set();

const ownerOf = (context) => users.get(context.oidc.params?.refresh_token) ?? context.oidc.params?.scope;
provider.on("refresh_token.saved", (token) => users.set(token.jti, token.accountId));
provider.on("grant.success", (context) => requests.push({ owner: ownerOf(context), outcome: "issued" }));
provider.on("grant.error", (context, error) => requests.push({ owner: ownerOf(context), outcome: error.error }));
provider.on("grant.success", (context) => losingAnswer.delete(ownerOf(context)) && context.socket.destroy());

// Does what the user's consent in a browser would do, and returns the first refresh token.
async function grantAccess(accountId, clientId) {
  const scope = "offline_access read";
  const grant = new provider.Grant({ accountId, clientId });
  grant.addOIDCScope(scope);
  const grantId = await grant.save();
  grants.set(accountId, grant);
  const client = await provider.Client.find(clientId);
  return new provider.RefreshToken({ accountId, client, grantId, scope, gty: "authorization_code" }).save();
}

// Returns the claims of a JWT that the key has signed, and that is valid for at most ten more minutes.
function verifiedClaims(jwt) {
  const [header, body, signature] = jwt.split(".");
  const claims = JSON.parse(Buffer.from(body, "base64url"));
  const now = Date.now() / 1000;
  const isSigned = verify("sha256", Buffer.from(`${header}.${body}`), publicKey, Buffer.from(signature, "base64url"));
  return isSigned && claims.iat <= now && now < claims.exp && claims.exp <= now + 600 ? claims : undefined;
}

function issueMockToken(allows) {
  const token = `mock-${randomUUID()}`;
  mockTokens.set(token, allows);
  requests.push({ owner: allows.subject, outcome: "issued" });
  return token;
}

async function answerAsGithub(request, installation) {
  const claims = verifiedClaims(request.headers.authorization.replace("Bearer ", ""));
  if (!claims || !request.headers["user-agent"]) return [401, { message: "A JSON web token could not be decoded" }];
  if (installation === "404") return [404, { message: "Not Found" }];
  const token = issueMockToken({ subject: `app ${claims.iss}`, installation, ...JSON.parse(await text(request)) });
  return [201, { token, expires_at: new Date(Date.now() + 3600_000).toISOString() }];
}

async function answerAsGoogle(request) {
  const form = new URLSearchParams(await text(request));
  const claims = verifiedClaims(form.get("assertion"));
  const isValid = form.get("grant_type").endsWith(":jwt-bearer") && claims?.aud === "https://auth.mock.test/google";
  if (!isValid) return [400, { error: "invalid_grant" }];
  return [200, { access_token: issueMockToken({ subject: claims.iss, scope: claims.scope, for: claims.sub }) }];
}

// A provider that departs from the standard in every known way.
async function answerOddly(request) {
  const form = new URLSearchParams(await text(request));
  if (!form.has("client_secret")) return [200, "error=incorrect_client_credentials"];
  return [200, `expires_in=60&access_token=${issueMockToken({ subject: "odd", audience: form.get("audience") })}`];
}

async function answerAsApi(request, path) {
  const [scheme, value] = (request.headers.authorization ?? "").split(" ");
  const token = scheme === "Basic" ? atob(value).replace("x-access-token:", "") : value;
  const found = (await provider.AccessToken.find(token)) ?? (await provider.ClientCredentials.find(token));
  const allows = found ? { subject: found.accountId ?? found.scope } : mockTokens.get(token);
  if (!allows || rejected.has(token) || path === "/api/locked") return [401, { subject: "nobody" }];

  seen.set(allows.subject, new Set(seen.get(allows.subject)).add(token));
  if (path === "/api/tokens") return [200, [...seen.get(allows.subject)]];
  return [200, { ...allows, body: (await text(request)) || undefined }];
}

async function answerTest(path, query) {
  const owner = query.get("owner");
  switch (path) {
    case "/test/grant":
      return grantAccess(owner, query.get("client"));
    case "/test/revoke":
      return grants.get(owner).destroy();
    case "/test/lose-answer":
      return losingAnswer.add(owner).size;
    case "/test/reject":
      return seen.get(owner).forEach((token) => rejected.add(token));
    case "/test/tokens":
      return [...seen.get(owner), ...[...users].filter(([, user]) => user === owner).map(([token]) => token)];
    case "/test/requests":
      return requests.filter((request) => request.owner === owner).map((request) => request.outcome);
    case "/test/key":
      return privateKey.export({ type: query.get("type"), format: "pem" });
  }
}

function answerAsMock(request) {
  const { pathname: path, searchParams: query } = new URL(request.url, "https://mock.test");
  if (path.startsWith("/app/installations/")) return answerAsGithub(request, path.split("/")[3]);
  if (path === "/google") return answerAsGoogle(request);
  if (path === "/odd") return answerOddly(request);
  if (path.startsWith("/api")) return answerAsApi(request, path);
  if (path.startsWith("/test/")) return answerTest(path, query).then((value) => [200, { value }]);
}

const answerAsProvider = provider.callback();
const server = createServer(async (request, response) => {
  const answer = answerAsMock(request);
  if (!answer) return answerAsProvider(request, response);
  const [status, body] = await answer;
  response.statusCode = status;
  response.end(typeof body === "string" ? body : JSON.stringify(body));
});
server.listen(0, "127.0.0.1", () => console.log(`listening on 127.0.0.1:${server.address().port}`));
