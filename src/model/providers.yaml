# The built-in provider table, in the format of a profile. docs/providers.md explains each field,
# and names the source that each row was checked against. A reference has a row only if it is required,
# has another relation than `needs`, names a host, a pool or a guarded kind, may leave its namespace, or is not plainly
# a reference without its CRD, which a backup by clusterctl does not have. The general rules find the others.
format: 1
providers:
  core:
    - {group: cluster.x-k8s.io, kinds: [Cluster], traits: [root]}
    - {group: cluster.x-k8s.io, kinds: [ClusterClass], traits: [root, always-shared, deletable-once-unused]}
    - {group: cluster.x-k8s.io, kinds: [MachineHealthCheck], traits: [slow-to-acknowledge]}
    # These describe the management cluster itself. Deleting an Operator's removes a provider.
    - {group: operator.cluster.x-k8s.io, kinds: ["*"], traits: [left]}
    - {group: clusterctl.cluster.x-k8s.io, kinds: ["*"], traits: [left]}
    - {group: controlplane.cluster.x-k8s.io, kinds: [KubeadmControlPlane], traits: [bears-renaming]}

  resource-sets:
    - group: addons.cluster.x-k8s.io
      kinds: [ClusterResourceSet]
      traits: [root, always-shared, paused-by-annotation]
      references: [{at: /spec/resources}]
    - {group: addons.cluster.x-k8s.io, kinds: [ClusterResourceSetBinding], traits: [made-on-sight]}

  helm:
    # The paused annotation only filters events here, so neither controller can be relied on.
    - group: addons.cluster.x-k8s.io
      kinds: [HelmChartProxy, HelmReleaseProxy]
      traits: [paused-by-annotation, acts-while-paused]
      references:
        - {at: /spec/credentials/secret, kind: Secret, required: true}
        - {at: /spec/tlsConfig/caSecret, kind: Secret, required: true}
    - {group: addons.cluster.x-k8s.io, kinds: [HelmChartProxy], traits: [root, always-shared]}
    # Without the kubeconfig, nothing can uninstall the release.
    - group: addons.cluster.x-k8s.io
      kinds: [HelmReleaseProxy]
      references: [{at: /spec/clusterRef, group: cluster.x-k8s.io, kind: Cluster, relation: belongs-to}]
      createdBefore: [Secret]

  in-cluster-ipam:
    - group: ipam.cluster.x-k8s.io
      kinds: [InClusterIPPool, InClusterPrefixPool, GlobalInClusterIPPool, GlobalInClusterPrefixPool]
      traits: [exclusive, paused-by-annotation, deletable-once-unused]

  metal3:
    - {group: metal3.io, kinds: ["*"], traits: [included]}
    - {group: ipam.metal3.io, kinds: ["*"], traits: [included, acts-while-paused]}
    - group: metal3.io
      kinds: [BareMetalHost]
      traits: [root, exclusive]
      references:
        - {at: /spec/consumerRef, relation: belongs-to}
        - {at: /spec/bmc/credentialsName, kind: Secret, required: true, local: true}
        - {at: /spec/preprovisioningNetworkDataName, kind: Secret, local: true}
        - &user-data {at: /spec/userData, kind: Secret}
        - &meta-data {at: /spec/metaData, kind: Secret}
        - &network-data {at: /spec/networkData, kind: Secret}
      # The provider pauses the hosts that it has claimed, and no others.
      awaits:
        annotations: [baremetalhost.metal3.io/paused, baremetalhost.metal3.io/status]
        when: {at: /spec/consumerRef/kind, is: Metal3Machine}
        # It writes neither on a host that someone else has paused.
        unless: {at: /metadata/annotations/baremetalhost.metal3.io~1paused, isNot: metal3.io/capm3, orEmpty: true}
        pause: metal3.io/capm3
      guard:
        at: /metadata/annotations/baremetalhost.metal3.io~1paused
        value: capi-move
        unless: {at: /metadata/annotations/baremetalhost.metal3.io~1paused, orEmpty: true}
      statusAnnotation: baremetalhost.metal3.io/status
      state:
        at: /provisioning/state
        provisioned: [provisioned, externally provisioned]
        inUse: [{at: /spec/consumerRef/name}, {at: /spec/image/url}, {at: /spec/customDeploy/method}]
      namedAfterNamespace: its Ironic node
    - group: metal3.io
      kinds: [BMCEventSubscription]
      traits: [acts-while-paused]
      references:
        - {at: /spec/hostName, kind: BareMetalHost, relation: belongs-to, local: true}
        - {at: /spec/httpHeadersRef, kind: Secret}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [Metal3Machine]
      references:
        - {at: /metadata/annotations/metal3.io~1BareMetalHost, group: metal3.io, kind: BareMetalHost, required: true}
        - {at: /spec/dataTemplate, kind: Metal3DataTemplate, required: true}
        - *user-data
        - *meta-data
        - *network-data
    - group: infrastructure.cluster.x-k8s.io
      kinds: [Metal3MachineTemplate]
      references:
        - {at: /spec/template/spec/userData, kind: Secret}
        - {at: /spec/template/spec/metaData, kind: Secret}
        - {at: /spec/template/spec/networkData, kind: Secret}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [Metal3Data]
      references: [{at: /spec/claim, kind: Metal3DataClaim}, *meta-data, *network-data]
    - group: infrastructure.cluster.x-k8s.io
      kinds: [Metal3DataTemplate]
      traits: [paused-by-annotation]
      references:
        - {at: /spec/metaData/ipAddressesFromPool, group: ipam.metal3.io, kind: IPPool}
        - {at: /spec/metaData/ipAddressesFromIPPool, group: ipam.metal3.io, kind: IPPool}
        - {at: /spec/networkData/networks/ipv4/ipAddressFromIPPool, group: ipam.metal3.io, kind: IPPool, local: true}
        - {at: /spec/networkData/networks/ipv6/ipAddressFromIPPool, group: ipam.metal3.io, kind: IPPool, local: true}
    - group: ipam.metal3.io
      kinds: [IPClaim]
      references: [{at: /spec/pool, kind: IPPool, relation: allocates-from, required: true}]
    - group: ipam.metal3.io
      kinds: [IPAddress]
      references: [{at: /spec/pool, kind: IPPool}, {at: /spec/claim, kind: IPClaim}]
    # A pool that sees a claim before its address hands out another address.
    - {group: ipam.metal3.io, kinds: [IPPool], traits: [exclusive, goes-with-claims], createdAfter: [IPClaim, IPAddress]}

  azure:
    # Under any other policy, deleting the object deletes the resource in Azure.
    - group: "*.azure.com"
      kinds: ["*"]
      traits: [included]
      references:
        - {at: /metadata/annotations/serviceoperator.azure.com~1credential-from, kind: Secret, required: true, local: true}
      guard:
        at: &policy /metadata/annotations/serviceoperator.azure.com~1reconcile-policy
        value: skip
        unless: {at: *policy, is: skip}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [AzureClusterIdentity]
      references:
        - {at: /spec/clientSecret, kind: Secret, required: true, when: {at: /spec/type, is: ServicePrincipal}}
      namedAfterNamespace: the list of namespaces that may use it
    - {group: infrastructure.cluster.x-k8s.io, kinds: [AzureManagedMachinePool], traits: [deletable-once-marked]}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [AzureASOManagedCluster, AzureASOManagedControlPlane, AzureASOManagedMachinePool]
      refuse:
        - when: {at: /spec/resources/metadata/annotations/serviceoperator.azure.com~1reconcile-policy, isNot: skip}
          because: sets a reconcile policy on one of its resources, so the provider cannot pause it
          remedy: take that annotation out of spec.resources for the move

  openstack:
    - group: infrastructure.cluster.x-k8s.io
      kinds: [OpenStackCluster, OpenStackMachine, OpenStackServer, OpenStackFloatingIPPool]
      references:
        - {at: /spec/identityRef, kind: Secret, required: true, unless: &shared {at: /spec/identityRef/type, is: ClusterIdentity}}
        - {at: /spec/identityRef, kind: OpenStackClusterIdentity, required: true, when: *shared}
        - {at: /spec/image/imageRef, group: openstack.k-orc.cloud, kind: Image}
        - {at: /spec/bastion/spec/image/imageRef, group: openstack.k-orc.cloud, kind: Image}
        - {at: /spec/userDataRef, kind: Secret}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [OpenStackClusterTemplate, OpenStackMachineTemplate]
      references:
        - {at: /spec/template/spec/identityRef, kind: Secret}
        - {at: /spec/template/spec/identityRef, kind: OpenStackClusterIdentity}
        - {at: /spec/template/spec/image/imageRef, group: openstack.k-orc.cloud, kind: Image}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [OpenStackCluster]
      namedAfterNamespace: its network, router, security groups and load balancer
    - group: infrastructure.cluster.x-k8s.io
      kinds: [OpenStackClusterIdentity]
      references: [{at: /spec/secretRef, kind: Secret, required: true}]
    - {group: infrastructure.cluster.x-k8s.io, kinds: [OpenStackFloatingIPPool], traits: [exclusive, acts-while-paused]}
    - group: openstack.k-orc.cloud
      kinds: ["*"]
      traits: [included, acts-while-paused]
      references: [{at: /spec/cloudCredentialsRef/secretName, kind: Secret, required: true, local: true}]
      guard: {at: /spec/managedOptions, value: {onDelete: detach}, unless: {at: /spec/managementPolicy, is: unmanaged}}

  tinkerbell:
    # With its status gone, a copy would run again, and image the host or switch it off.
    - {group: tinkerbell.org, kinds: [Workflow], traits: [left]}
    - {group: bmc.tinkerbell.org, kinds: [Job, Task], traits: [left]}
    - {group: tinkerbell.org, kinds: [Template], traits: [included]}
    - group: tinkerbell.org
      kinds: [Hardware]
      traits: [included, exclusive]
      references:
        - at: /metadata/labels/v1alpha1.tinkerbell.org~1ownerName
          group: infrastructure.cluster.x-k8s.io
          kind: TinkerbellMachine
          relation: belongs-to
        - {at: /spec/bmcRef, group: bmc.tinkerbell.org, kind: Machine, relation: adopts}
      namespaceFields: [/metadata/labels/v1alpha1.tinkerbell.org~1ownerNamespace]
      refuse:
        - when: {at: /metadata/labels/v1alpha1.tinkerbell.org~1ownerName}
          unless: {at: /metadata/annotations/v1alpha1.tinkerbell.org~1provisioned, is: "true"}
          because: is claimed but not marked as provisioned, so the target would image it again
          remedy: wait for its Workflow to end
    - group: bmc.tinkerbell.org
      kinds: [Machine]
      traits: [included, exclusive, acts-while-paused]
    - group: infrastructure.cluster.x-k8s.io
      kinds: [TinkerbellMachine]
      references: [{at: /spec/hardwareName, group: tinkerbell.org, kind: Hardware, required: true, local: true}]
    - group: infrastructure.cluster.x-k8s.io
      kinds: [TinkerbellCluster]
      references: [{at: /spec/templateOverrideRef, group: tinkerbell.org, kind: Template}]

  aws:
    - {group: infrastructure.cluster.x-k8s.io, kinds: [ROSANetwork, ROSARoleConfig], traits: [acts-while-paused]}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [AWSClusterStaticIdentity]
      references: [{at: /spec/secretRef, kind: Secret, namespace: capa-system, required: true}]
    - group: infrastructure.cluster.x-k8s.io
      kinds: [AWSCluster]
      namedAfterNamespace: any network or application load balancer that its spec does not name

  vsphere:
    - group: infrastructure.cluster.x-k8s.io
      kinds: [VSphereClusterIdentity]
      references: [{at: /spec/secretName, kind: Secret, namespace: capv-system, required: true}]
    - group: infrastructure.cluster.x-k8s.io
      kinds: [VSphereMachine]
      references: [{at: /spec/failureDomain, kind: VSphereDeploymentZone}]
    - group: cluster.x-k8s.io
      kinds: [Machine]
      references:
        - at: /spec/failureDomain
          group: infrastructure.cluster.x-k8s.io
          kind: VSphereDeploymentZone
          when: {at: /spec/infrastructureRef/kind, is: VSphereMachine}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [VSphereDeploymentZone]
      references: [{at: /spec/failureDomain, kind: VSphereFailureDomain, required: true}]
    - group: infrastructure.cluster.x-k8s.io
      kinds: [VSphereVM]
      references: [{at: /spec/bootstrapRef, kind: Secret}]
      refuse:
        - unless: {at: /spec/biosUUID}
          because: has no biosUUID, so the provider would look for its VM by a UID that a move changes
          remedy: wait until the provider has recorded it

  hosted-control-planes:
    - group: controlplane.cluster.x-k8s.io
      kinds: [K0smotronControlPlane, KamajiControlPlane, HostedControlPlane]
      traits: [hosted]
    - {group: infrastructure.cluster.x-k8s.io, kinds: [VCluster], traits: [hosted]}
    - {group: k0smotron.io, kinds: [Cluster], traits: [hosted, acts-while-paused]}
    - {group: kamaji.clastix.io, kinds: [TenantControlPlane], traits: [hosted, acts-while-paused]}

  k0smotron:
    - {group: "*.cluster.x-k8s.io", kinds: [K0s*, RemoteMachine, RemoteCluster], traits: [sleeps-through-unpause]}
    # Only its status says that it is reserved, and for which machine.
    - group: infrastructure.cluster.x-k8s.io
      kinds: [PooledRemoteMachine]
      traits: [root, exclusive, carries-status]
      references: [{at: /status/machineRef, kind: RemoteMachine, relation: belongs-to}]
    # A controller joins as a Node only if it is told to be a worker too.
    - group: cluster.x-k8s.io
      kinds: [Machine]
      withoutNode:
        - {at: /spec/bootstrap/configRef/kind, is: K0sControllerConfig}
        - {at: /metadata/ownerReferences/kind, is: K0sControlPlane}

  kubevirt:
    - group: infrastructure.cluster.x-k8s.io
      kinds: [KubevirtCluster]
      refuse:
        - unless: {at: /spec/infraClusterSecretRef}
          because: has no infraClusterSecretRef, so its VMs live on the source, and the target would make blank ones
          remedy: if the source is to go on running the VMs, set spec.infraClusterSecretRef here and on its KubevirtMachines to a Secret with the source's kubeconfig

  sidero:
    # Sidero wipes an accepted Server that has no binding, which has the Server's name.
    - group: metal.sidero.dev
      kinds: [Server]
      traits: [included, exclusive, acts-while-paused]
      references: [{at: /metadata/name, group: infrastructure.cluster.x-k8s.io, kind: ServerBinding}]
      createdAfter: [ServerBinding]
    - {group: infrastructure.cluster.x-k8s.io, kinds: [ServerBinding], traits: [acts-while-paused]}
    - group: infrastructure.cluster.x-k8s.io
      kinds: [MetalMachine]
      traits: [acts-while-paused]
      references:
        - {at: /spec/serverRef, group: metal.sidero.dev, kind: Server}
        # A backup by clusterctl has the Servers alone.
        - {at: /spec/serverRef/name, kind: ServerBinding, required: true}

  ibm-cloud:
    - {group: infrastructure.cluster.x-k8s.io, kinds: [IBMPowerVSImage], traits: [acts-while-paused]}

  cloud-director:
    # Without status.infraId, the provider builds the cluster's network again.
    - {group: infrastructure.cluster.x-k8s.io, kinds: [VCDCluster], traits: [carries-status]}

  infoblox:
    - group: ipam.cluster.x-k8s.io
      kinds: [InfobloxInstance]
      references: [{at: /spec/credentialsSecretRef, kind: Secret, required: true}]

  # These two may name another namespace, and their CRDs do not say what they refer to.
  nutanix:
    - group: infrastructure.cluster.x-k8s.io
      kinds: [NutanixCluster]
      references: [{at: /spec/prismCentral/additionalTrustBundle, kind: ConfigMap}]

  rke2:
    - group: controlplane.cluster.x-k8s.io
      kinds: [RKE2ControlPlane]
      references: [{at: /spec/serverConfig/auditPolicySecret, kind: Secret}]

  scaleway:
    - group: infrastructure.cluster.x-k8s.io
      kinds: [ScalewayCluster, ScalewayManagedCluster]
      namedAfterNamespace: the tags of its cloud resources

  digitalocean:
    - group: infrastructure.cluster.x-k8s.io
      kinds: [DOCluster]
      namedAfterUid: the tags of its droplets and its load balancer
