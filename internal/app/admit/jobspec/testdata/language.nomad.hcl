# As much of the job language as fits in one file. It is not meant to run.

variables {
  word = "x"
}

variable "teams" {
  type    = map(object({ hosts = list(string) }))
  default = { a = { hosts = ["a.test"] }, b = { hosts = ["b.test", "c.test"] } }
}

variable "count" {
  default = 3

  validation {
    condition     = var.count < 10
    error_message = "The count must be below 10."
  }
}

locals {
  late  = "${local.early}-1"
  early = upper(var.word)
}

job "language" {
  id   = "another/${var.word}"
  meta = { "a.b" = "c" }

  vault { role = "job" }
  secret "job" {
    provider = "nomad"
    path     = "x"
  }

  constraint { distinct_hosts = true }
  constraint { distinct_property = "${meta.rack}" }
  constraint {
    attribute = attr.kernel.name
    version   = "> 1"
  }
  constraint {
    attribute = "${node.class}"
    value     = "x"
  }
  affinity {
    attribute = "${meta["a.b"]}"
    regexp    = "x"
    weight    = -50
  }
  spread {
    attribute = "${node.datacenter}"
    target "dc1" { percent = 70 }
  }
  periodic { crons = ["* * * * *"] }
  parameterized { meta_required = ["a"] }

  task "alone" { driver = "docker" }

  dynamic "group" {
    for_each = var.teams
    iterator = team
    labels   = [team.key]

    content {
      count = var.count

      dynamic "task" {
        for_each = team.value.hosts
        labels   = ["${team.key}-${task.key}"]

        content {
          config {
            egress { allow = [task.value] }
          }
        }
      }
    }
  }

  group "g" {
    vault {
      role = "group"
      env  = false
    }
    secret "group" {
      provider = "vault"
      path     = "y"
      config { engine = "kv_v2" }
    }
    network {
      port "a" { static = 80 }
      port "b" { to = 8080 }
      dns { servers = ["192.0.2.1"] }
    }
    volume "v" { source = "s" }
    scaling {
      max = 3
      policy { a = 1 }
    }
    service {
      port = "a"
      check {
        interval = "10s"
        header { Accept = ["text/plain"] }
      }
      connect {
        sidecar_service {}
      }
    }

    task "t" {
      kill_timeout   = 5
      shutdown_delay = "1m30s"
      env            = { A = 1 }

      identity { name = "x" }
      identity { env = true }
      lifecycle { hook = "prestart" }
      scaling "cpu" {
        policy { a = 1 }
      }
      volume_mount {
        volume      = "v"
        destination = "/v"
      }
      artifact {
        source = "https://a.test/x"
        options { checksum = "md5:${md5("x")}" }
      }
      template {
        destination = "local/x"
        data        = <<-TEXT
          %{for name, team in var.teams~}
          ${name}: ${join(",", team.hosts)} ${NOMAD_ALLOC_ID}
          %{endfor~}
        TEXT
      }

      config {
        runtime  = "${NOMAD_X}-${var.word}-${attr.cpu.arch} ${ node.unique.name } ${env["a.b"]}"
        bare     = NOMAD_X
        escapes  = "$${HOME} $$${HOME} %%{x} %%%{x}"
        object   = { a = { b = 1 }, l = [{ x = 1.5 }] }
        computed = merge({ a = 1 }, { for x in ["b"] : x => true })
        nothing  = null
        empty    = []
        functions = [
          format("%03d", max(1, 7)), try(var.teams.z, "none"), base64decode(base64encode("é")), sha256("x"),
          replace("a.b", ".", "-"), length(split(",", "a,b")), jsonencode(range(3)), urlencode("a b"),
          convert(["1"], list(number)), indent(2, "a\nb"),
          yamldecode("a: &x [1, b]\nc: *x").c, yamlencode({ a = [1, "b"] }), uuidv5("dns", "a.test"), strlen(uuidv4()),
          cidrhost("10.0.0.0/8", 258), cidrnetmask("10.0.0.0/12"), cidrsubnet("10.0.0.0/8", 8, 2), cidrsubnets("10.0.0.0/8", 4, 8),
          fileexists("absent"), basename("/a/b"), file("words.txt"), lookup({ a = "b" }, "c", "d"),
        ]

        labelled "l" "m" { y = local.late }
        dynamic "rule" {
          for_each = ["a"]
          content { host = rule.value }
        }
      }
    }
  }
}
