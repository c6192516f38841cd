"""Prints the headers for the body on stdin, signed by the sender's own library: SCHEME ID AGE SECRET...

Linear's and Shopify's libraries can only verify, so they are asked to accept a signature that is made here. For Twilio,
ID is the URL that it calls.
"""

import base64
import hmac
import json
import subprocess
import sys
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl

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
elif scheme == "svix":
    from svix.webhooks import Webhook

    signature = Webhook(secrets[0]).sign(delivery, datetime.fromtimestamp(now, UTC), body)
    headers = {"svix-id": delivery, "svix-timestamp": str(now), "svix-signature": signature}
elif scheme == "linear":
    signature = hmac.digest(secrets[0].encode(), body.encode(), "sha256").hex()
    script = f"""import {{LinearWebhookClient}} from '@linear/sdk/webhooks'; Date.now = () => {now * 1000};
        new LinearWebhookClient(process.argv[1]).verify(Buffer.from(process.argv[2]), process.argv[3])"""
    subprocess.check_call(["node", "--input-type=module", "-e", script, secrets[0], body, signature], cwd=sys.prefix)
    headers = {"Linear-Signature": signature, "Linear-Delivery": delivery}
elif scheme == "shopify":
    from shopify_app import ShopifyApp

    signature = base64.b64encode(hmac.digest(secrets[0].encode(), body.encode(), "sha256")).decode()
    headers = {"X-Shopify-Hmac-Sha256": signature, "X-Shopify-Shop-Domain": "example.myshopify.com"}
    assert ShopifyApp("app", secrets[0]).verify_webhook_req({"method": "POST", "headers": headers, "body": body}).ok
elif scheme == "twilio":
    from twilio.request_validator import RequestValidator
    from werkzeug.datastructures import MultiDict

    fields = {} if "bodySHA256" in delivery else MultiDict(parse_qsl(body, keep_blank_values=True))
    headers = {"X-Twilio-Signature": RequestValidator(secrets[0]).compute_signature(delivery, fields)}
else:
    sys.exit(f"there is no signer for the scheme {scheme}")

print(json.dumps(headers))
