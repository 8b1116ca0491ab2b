"""Print the template as CloudFormation sees it, after SAM's transform.

This runs in SAM CLI's environment, which has the translator.
"""

import json
import sys
from pathlib import Path

from samtranslator.parser.parser import Parser
from samtranslator.translator.translator import Translator
from samtranslator.yaml_helper import yaml_parse

if __name__ == "__main__":
    # Through JSON, so that YAML's aliases become separate objects.
    template = json.loads(json.dumps(yaml_parse(Path("template.yaml").read_text())))
    for resource in template["Resources"].values():
        properties = resource["Properties"]
        for uploaded in properties.keys() & {"CodeUri", "ContentUri"}:
            properties[uploaded] = f"s3://artifacts/{properties[uploaded]}"
    json.dump(Translator(None, Parser()).translate(template, {}), sys.stdout, indent=1)
