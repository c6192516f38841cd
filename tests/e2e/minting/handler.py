"""A Lambda handler that uses boto3 with no keys of its own. Each request's body names the function to run."""

import gzip
import io
import json
import os

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

config = Config(s3={"addressing_style": "path"}, retries={"total_max_attempts": 1})


def s3():
    return boto3.client("s3", endpoint_url="https://s3.mock.test", config=config)


def keys_in_environment():
    return [os.environ.get(f"AWS_{name}") for name in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"]]


def odd_keys_that_fail():
    client = s3()
    failed = []
    for name in ["a b", "a+b", "100%", "a%2Fb", "é/日本", "a?b#c", "x=1&y", "~*'()!", "a..b", "[a]:@,;$"]:
        key = f"odd/{name}"
        client.put_object(Bucket="bucket", Key=key, Body=key.encode(), Metadata={"note": "a  b"})
        listed = [entry["Key"] for entry in client.list_objects_v2(Bucket="bucket", Prefix=key)["Contents"]]
        if listed != [key] or client.get_object(Bucket="bucket", Key=key)["Body"].read() != key.encode():
            failed.append(key)
    return failed


def multipart():
    client = s3()
    data = os.urandom(12 << 20)
    parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    client.upload_fileobj(io.BytesIO(data), "bucket", "large", Config=parts)
    copy = io.BytesIO()
    client.download_fileobj("bucket", "large", copy, Config=parts)
    tag = client.head_object(Bucket="bucket", Key="large")["ETag"]
    return {"parts": tag.strip('"').split("-")[1], "is_same": copy.getvalue() == data}


def larger_than_the_gateway_buffers():
    client = s3()
    client.put_object(Bucket="bucket", Key="streamed", Body=bytes(40 << 20))
    return client.head_object(Bucket="bucket", Key="streamed")["ContentLength"] >> 20


def compressed_object_is_unchanged():
    client = s3()
    data = gzip.compress(os.urandom(100_000))
    client.put_object(Bucket="bucket", Key="packed", Body=data, ContentEncoding="gzip")
    answer = client.get_object(Bucket="bucket", Key="packed")
    return answer["ContentLength"] == len(data) and answer["Body"].read() == data


def under_the_role():
    boto3.client("dynamodb", endpoint_url="https://role.mock.test/inbox/role", config=config).list_tables()


def another_service():
    client = boto3.client("dynamodb", endpoint_url="https://tables.mock.test/inbox/a%20b", config=config)
    return client.list_tables(Limit=3)["ResponseMetadata"]["HTTPStatusCode"]


def handler(event, context):
    return {"statusCode": 200, "body": json.dumps(globals()[event["body"]]())}
