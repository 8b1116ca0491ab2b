"""The built stack, deployed once to ministack with its roles enforced."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import boto3
import httpx2
import pytest

from tests.deployment.programs import ROOT, free_port, locked, run, serving
from tests.support.provider import FakeProvider

NAME = "deployed"


@dataclass(frozen=True)
class Stack:
    name: str
    endpoint: str
    outputs: dict

    def aws(self, service):
        return boto3.client(service, endpoint_url=self.endpoint)

    def turnkeep(self, *arguments, status=0):
        """Run the command as the operator of this stack."""
        command = Path(sys.executable).with_name("turnkeep")
        environment = {"AWS_ENDPOINT_URL": self.endpoint}
        return run(command, *arguments, "--stack", self.name, env=environment, status=status)

    @property
    def url(self):
        """Where ministack serves the `ApiUrl` that AWS would."""
        on_aws = httpx2.URL(self.outputs["ApiUrl"])
        api_id = on_aws.host.split(".")[0]
        return f"{self.endpoint}/restapis/{api_id}{on_aws.path}/_user_request_"

    @property
    def environment(self):
        """What the functions that run turns are given."""
        function = self.aws("lambda").get_function(FunctionName=self.outputs["ApiFunction"])
        variables = function["Configuration"]["Environment"]["Variables"]
        return variables | {"AWS_ENDPOINT_URL": self.endpoint}


@pytest.fixture(scope="session")
def translated(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "translated.json"
    path.write_text(run(locked("sam", "python"), Path(__file__).with_name("translate.py")))
    return path


@pytest.fixture(scope="session")
def resources(translated):
    return json.loads(translated.read_text())["Resources"]


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    run(locked("sam", "sam"), "build", "--build-dir", folder)
    return folder


@pytest.fixture(scope="session")
def lambda_python(tmp_path_factory):
    """Lambda's Python with nothing installed, so that only the layer can satisfy an import."""
    folder = tmp_path_factory.mktemp("python")
    run(locked("emulators", "python"), "-m", "venv", "--without-pip", folder)
    return folder / "bin/python"


@pytest.fixture(scope="session")
def stack_provider():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture(scope="session")
def ministack(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ministack"), free_port()
    settings = {
        "AUTH": "true",
        "BIND_HOST": "127.0.0.1",
        "MINISTACK_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        "TMPDIR": str(folder),
        # Given an engine, it would remove the containers of the developer's own ministack.
        "DOCKER_HOST": f"unix://{folder}/none",
    }
    program = locked("emulators", "ministack")
    with serving(program, port=port, log=folder / "log", env=settings, cwd=folder):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def deploy(build, ministack, stack_provider):
    secrets = boto3.client("secretsmanager", endpoint_url=ministack)
    usual = {
        "Model": "deployed-model",
        "ModelBaseUrl": stack_provider.url,
        "ModelKeySecret": secrets.create_secret(Name="key", SecretString="sk-deployed")["ARN"],
        "TimeZone": "Asia/Shanghai",
        "CorsOrigins": "https://app.example",
        # ministack has neither the adapter's layer nor streamed integrations.
        "Streaming": "false",
    }

    def deploy(name, **parameters):
        overrides = (f"{parameter}={value}" for parameter, value in (usual | parameters).items())
        run(
            *(locked("sam", "sam"), "deploy", "--stack-name", name, "--no-confirm-changeset"),
            *("--template-file", build / "template.yaml", "--config-file", ROOT / "samconfig.toml"),
            *("--parameter-overrides", *overrides),
            env={"AWS_ENDPOINT_URL": ministack},
        )
        cloudformation = boto3.client("cloudformation", endpoint_url=ministack)
        (described,) = cloudformation.describe_stacks(StackName=name)["Stacks"]
        outputs = {output["OutputKey"]: output["OutputValue"] for output in described["Outputs"]}
        stack = Stack(name, ministack, outputs)
        # With the schedule on, a test could not tell whether a function had woken the worker.
        for rule in stack.aws("events").list_rules()["Rules"]:
            stack.aws("events").disable_rule(Name=rule["Name"])
        return stack

    return deploy


@pytest.fixture(scope="session")
def stack(deploy):
    stack = deploy(NAME)
    # The bucket's policy refuses plain HTTP, and ministack is reached by nothing else.
    stack.aws("s3").delete_bucket_policy(Bucket=stack.outputs["BucketName"])
    return stack


@pytest.fixture(scope="session")
def api_key(stack):
    return stack.turnkeep("keys", "create", "--tenant", "acme").strip()


@pytest.fixture
def gateway(stack, api_key):
    headers = {"Authorization": f"Bearer {api_key}"}
    with httpx2.Client(base_url=stack.url, headers=headers, timeout=60) as client:
        yield client
