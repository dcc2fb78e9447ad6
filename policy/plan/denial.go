package plan

// A DenialCode tells programs why something was denied. Codes are stored in signed
// records, so a code never changes its spelling or its meaning.
type DenialCode string

// The denial codes. docs/audit.md says what each means.
const (
	DenyNotAllowed         DenialCode = "not_in_allow_list"
	DenyListed             DenialCode = "deny_list"
	DenyInvalidTarget      DenialCode = "invalid_target"
	DenyPrivateAddress     DenialCode = "private_address"
	DenyClusterAddress     DenialCode = "cluster_address"
	DenyNoRule             DenialCode = "no_matching_rule"
	DenyAmbiguousPath      DenialCode = "ambiguous_path"
	DenyCredentialScope    DenialCode = "credential_scope"
	DenyPushRef            DenialCode = "push_ref"
	DenyNotApproved        DenialCode = "not_approved"
	DenyApprovalLimit      DenialCode = "approval_limit"
	DenyPolicyChanged      DenialCode = "policy_changed"
	DenyRevoked            DenialCode = "revoked"
	DenyQuarantined        DenialCode = "quarantined"
	DenyNotGranted         DenialCode = "not_granted"
	DenyConnectionBudget   DenialCode = "connection_budget"
	DenyConnectionRate     DenialCode = "connection_rate"
	DenyBytesBudget        DenialCode = "bytes_budget"
	DenyRequestBudget      DenialCode = "request_budget"
	DenyRequestRate        DenialCode = "request_rate"
	DenyTokenBudget        DenialCode = "token_budget"
	DenySharedBudget       DenialCode = "shared_budget"
	DenyBatchBudget        DenialCode = "batch_budget"
	DenyHostMismatch       DenialCode = "host_mismatch"
	DenyProtocol           DenialCode = "unsupported_protocol"
	DenyUninspectable      DenialCode = "uninspectable_request"
	DenyCertificate        DenialCode = "certificate_rejected"
	DenyClientCertificate  DenialCode = "client_certificate"
	DenyPublishedLater     DenialCode = "published_later"
	DenyDateUnknown        DenialCode = "date_unknown"
	DenyGatewayLimit       DenialCode = "gateway_limit"
	DenyGatewayFault       DenialCode = "gateway_fault"
	DenyFirewall           DenialCode = "kernel_firewall"
	DenySyscallListed      DenialCode = "syscall_deny_list"
	DenySyscallPrivileged  DenialCode = "syscall_privileged"
	DenySyscallUnauditable DenialCode = "syscall_unauditable"
	DenySyscall32Bit       DenialCode = "syscall_32_bit"
)

// DenialCodes lists every code.
func DenialCodes() []DenialCode {
	return []DenialCode{
		DenyNotAllowed, DenyListed, DenyInvalidTarget, DenyPrivateAddress, DenyClusterAddress, DenyNoRule, DenyAmbiguousPath,
		DenyCredentialScope, DenyPushRef, DenyNotApproved, DenyApprovalLimit,
		DenyConnectionBudget, DenyConnectionRate, DenyBytesBudget, DenyRequestBudget, DenyRequestRate, DenyTokenBudget, DenySharedBudget, DenyBatchBudget,
		DenyHostMismatch, DenyProtocol, DenyUninspectable, DenyCertificate, DenyClientCertificate, DenyGatewayLimit, DenyGatewayFault, DenyFirewall,
		DenyPublishedLater, DenyDateUnknown, DenyPolicyChanged, DenyRevoked, DenyQuarantined, DenyNotGranted,
		DenySyscallListed, DenySyscallPrivileged, DenySyscallUnauditable, DenySyscall32Bit,
	}
}
