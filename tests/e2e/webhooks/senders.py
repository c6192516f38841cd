"""Prints the headers for the body on stdin, signed by the sender's own library: SCHEME ID AGE SECRET..."""

import json
import subprocess
import sys
import time
from datetime import UTC, datetime

scheme, delivery, age, *secrets = sys.argv[1:]
body, now = sys.stdin.buffer.read().decode(), int(time.time()) - int(age)

if scheme == "github":
    script = "import {sign} from '@octokit/webhooks-methods'; console.log(await sign(...process.argv.slice(1)))"
    signature = subprocess.check_output(["node", "--input-type=module", "-e", script, secrets[0], body], cwd=sys.prefix)
    headers = {"X-Hub-Signature-256": signature.decode().strip(), "X-GitHub-Delivery": delivery}
elif scheme == "stripe":
    from stripe import WebhookSignature

    signed = [WebhookSignature.generate_signature_header(body, secret, now) for secret in secrets]
    headers = {"Stripe-Signature": ",".join(signed[:1] + [other.split(",")[1] for other in signed[1:]])}
elif scheme == "slack":
    from slack_sdk.signature import SignatureVerifier

    signature = SignatureVerifier(secrets[0]).generate_signature(timestamp=str(now), body=body)
    headers = {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": str(now)}
elif scheme in ("standard", "challenge"):
    from standardwebhooks import Webhook

    signatures = [Webhook(secret).sign(delivery, datetime.fromtimestamp(now, UTC), body) for secret in secrets]
    headers = {"webhook-id": delivery, "webhook-timestamp": str(now), "webhook-signature": " ".join(signatures)}
    if scheme == "challenge":
        headers = {"webhook-challenge-response": Webhook(secrets[0]).endpoint_verification_response(body)}
else:
    sys.exit(f"there is no signer for the scheme {scheme}")

print(json.dumps(headers))
