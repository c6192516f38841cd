"""Evaluates the expression in its argument, which uses boto3, and prints its value or its error as JSON."""

import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

client = boto3.client("lambda", config=Config(retries={"total_max_attempts": 1}))


def invoke(function, event, **options):
    answer = client.invoke(FunctionName=function, Payload=json.dumps(event), **options)
    return {
        "status": answer["StatusCode"],
        "id": answer["ResponseMetadata"]["RequestId"],
        "error": answer.get("FunctionError"),
        "log": base64.b64decode(answer.get("LogResult", "")).decode(),
        "result": json.loads(answer["Payload"].read() or "null"),
    }


def stream(function, event, **options):
    answer = client.invoke_with_response_stream(FunctionName=function, Payload=json.dumps(event), **options)
    *chunks, last = answer["EventStream"]
    return {"text": b"".join(chunk["PayloadChunk"]["Payload"] for chunk in chunks).decode(), **last["InvokeComplete"]}


def in_parallel(call, arguments):
    return list(ThreadPoolExecutor(8).map(call, arguments))


try:
    value = eval(sys.argv[1])
except ClientError as error:
    value = {"refused": error.response["Error"]["Code"], "message": error.response["Error"]["Message"]}
print(json.dumps(value))
