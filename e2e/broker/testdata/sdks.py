"""Uses the official SDKs as their manuals say, with no setting for Paddock."""

# Only the test's image has them.
# mypy: disable-error-code="import-not-found"

import anthropic
import boto3
import openai

question = [{"role": "user", "content": "a confidential prompt"}]

claude = anthropic.Anthropic()
print(
    "anthropic:",
    claude.messages.create(model="claude-test", max_tokens=99, messages=question)
    .content[0]
    .text,
)
with claude.messages.stream(
    model="claude-test", max_tokens=99, messages=question
) as stream:
    print(
        "anthropic stream:",
        "".join(stream.text_stream),
        stream.get_final_message().content[1].name,
    )
try:
    claude.messages.create(model="claude-test", max_tokens=99, messages=question)
except anthropic.PermissionDeniedError as refusal:
    print("anthropic refusal:", refusal)

gpt = openai.OpenAI()
print(
    "chat:",
    gpt.chat.completions.create(model="gpt-test", messages=question)
    .choices[0]
    .message.content,
)
for usage in True, False:
    chunks = gpt.chat.completions.create(
        model="gpt-test",
        messages=question,
        stream=True,
        stream_options={"include_usage": usage},
    )
    print(
        "chat stream:",
        "".join(
            choice.delta.content or "" for chunk in chunks for choice in chunk.choices
        ),
    )
print("response:", gpt.responses.create(model="gpt-test", input=question).output_text)
print(
    "response stream:",
    [
        event.type
        for event in gpt.responses.create(model="gpt-test", input=question, stream=True)
    ],
)
print("models:", [model.id for model in gpt.models.list()])
try:
    gpt.models.list()
except openai.PermissionDeniedError as refusal:
    print("openai refusal:", refusal)

aws = boto3.Session(region_name="eu-west-1")
s3, key = aws.client("s3", endpoint_url="https://aws.test"), "odd name/ü+%41.txt"
s3.put_object(
    Bucket="bucket", Key=key, Body=b"x" * 6_000_000, Metadata={"note": "two  spaces"}
)
print(
    "s3:",
    s3.get_object(Bucket="bucket", Key=key, VersionId="a b+c")["Body"].read().decode(),
)
invoked = aws.client("lambda", endpoint_url="https://aws.test").invoke(
    FunctionName="arn:aws:lambda:eu-west-1:123456789012:function:f",
    Qualifier="live",
    Payload=b'"' + b"y" * 1_000_000 + b'"',
)
print("lambda:", invoked["Payload"].read().decode())
