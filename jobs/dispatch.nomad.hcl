# One allocation for each task, with nothing but Nomad. It needs policy.hcl on the nodes.
#
#   nomad job run dispatch.nomad.hcl
#   echo 'echo "hello from $NOMAD_META_task"' | nomad job dispatch -namespace agents -meta task=greeting task -
#   paddock report ALLOC_ID
#
# Nomad starts only a few allocations a second. For many short tasks, use `paddock batch`.

variable "image" {
  type    = string
  default = "python:3.13-slim"
}

variable "isolation" {
  type    = string
  default = "cloud-hypervisor"
}

job "task" {
  type      = "batch"
  namespace = "agents"

  parameterized {
    payload       = "required" # at most 16 KiB
    meta_required = ["task"]
  }

  group "task" {
    # A second attempt would be a second chance.
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }

    task "task" {
      driver = "paddock"

      dispatch_payload {
        file = "task.sh"
      }

      config {
        image     = var.image
        isolation = var.isolation
        command   = "sh"
        args      = ["/local/task.sh"]

        limits {
          timeout = "10m"
        }
      }

      resources {
        cpu    = 1000
        memory = 512
      }
    }
  }
}
