# Builds its tools once on each node, and then starts every run from the result. It
# counts its runs on a volume. It needs setup-policy.hcl on the nodes.

variable "image" {
  type    = string
  default = "busybox:1.37"
}

variable "isolation" {
  type    = string
  default = "cloud-hypervisor"
}

job "trial" {
  type      = "batch"
  namespace = "trials"

  parameterized {}

  group "trial" {
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }

    task "trial" {
      driver = "paddock"

      # The set-up runs again when this changes.
      template {
        destination = "local/setup.sh"
        data        = <<-EOF
          echo "building the tools"
          mkdir -p /opt/tools
          cat /proc/sys/kernel/random/uuid > /opt/tools/build-id
        EOF
      }

      config {
        image     = var.image
        isolation = var.isolation
        setup     = ["sh", "-e", "/local/setup.sh"]

        command = "sh"
        args    = ["-c", "echo run >> /history/runs; echo run $(wc -l < /history/runs) with build $(cat /opt/tools/build-id)"]

        volume {
          name = "trial-history"
          path = "/history"
          size = "32MiB"
        }
        limits {
          disk = "128MiB"
        }
      }

      resources {
        cpu    = 500
        memory = 256
      }
    }
  }
}
